"""All that exists because of ``torch_sparse.SparseTensor``. None of it needs that package."""
