"""The formats of data files. Each module gives a `Source` for one of them."""
