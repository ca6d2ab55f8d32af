"""Loading a published checkpoint through its own library, with every weight accounted for."""
