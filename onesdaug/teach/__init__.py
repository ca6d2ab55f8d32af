"""`onesdaug teach`: the heap and its labels, the routes, and the page in `page/`."""
