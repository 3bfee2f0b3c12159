"""Everything that is inferred from a file's name or content, for when no option settles it.

The readers beside this package parse what they are told to. An explicit option is never overruled here.
"""
