"""The rows' vectors at each site, wherever they are: in the store, in a user's arrays, or passing by."""
