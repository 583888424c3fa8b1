"""An adapter's thin products, its dropout, and its matrices as a GEMM takes them."""
