"""A KV cache in pages that sequences share (Kwon et al., 2023, arXiv:2309.06180).

`tables` says which page holds which tokens, `pool` holds the pages, `runs` attends to them, and `cache`
joins the three for one layer of a model.
"""
