"""Compare the files that are not weights with the source's, as their readers understand them."""
