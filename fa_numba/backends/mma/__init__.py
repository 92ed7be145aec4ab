"""Attention on the tensor cores of every GPU since Turing: mma.sync, ldmatrix and cp.async."""
