"""Each back end plans the forward and the backward pass of a problem."""
