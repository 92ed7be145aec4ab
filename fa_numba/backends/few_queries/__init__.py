"""A few queries against many keys: decoding, and its backward pass."""
