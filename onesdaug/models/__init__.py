"""Finding and loading the models of a recipe, and refusing those that cannot be exported."""
