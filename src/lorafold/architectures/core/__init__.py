"""The notations in which a model family is described, and the code that reads them."""
