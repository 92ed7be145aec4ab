"""Small kernels that every GPU back end needs: copies, reductions, the cache append and the like."""
