"""PyTorch's functions by name, sorted by what they make of an absent entry."""

from __future__ import annotations

ZERO_PRESERVING = """
    abs absolute angle arcsin arcsinh arctan arctanh asin asinh atan atanh ceil conj conj_physical
    deg2rad erf erfinv expm1 fix floor frac isinf isnan isneginf isposinf log1p nan_to_num neg
    negative positive rad2deg relu round sgn sign signbit sin sinh sqrt square tan tanh trunc
""".split()
ZERO_FILLING = """
    acos acosh arccos arccosh cos cosh digamma erfc exp exp2 i0 isfinite lgamma log log10 log2
    logical_not logit reciprocal rsqrt sigmoid sinc
""".split()

SCALING = ["mul", "multiply", "div", "divide", "true_divide"]
_ARITHMETIC = """
    add sub subtract addcmul addcdiv lerp pow clamp clip clamp_min clamp_max maximum minimum copy
    masked_fill
""".split()
RANDOM_FILLS = "bernoulli cauchy exponential geometric log_normal normal random uniform".split()
IN_PLACE = [*ZERO_PRESERVING, *ZERO_FILLING, *SCALING, *_ARITHMETIC, "zero", "fill", *RANDOM_FILLS]

#: Their results are masks, which are dense where an absent entry makes them true.
PREDICATES = """
    eq ne lt le gt ge not_equal less less_equal greater greater_equal isclose isfinite logical_not
    logical_and logical_or logical_xor bitwise_not invert
""".split()

#: These two kinds read no element.
QUESTIONS = """
    shape size ndim dim ndimension __len__ layout sparse_dim dense_dim _nnz numel nelement nbytes
    device dtype itemsize element_size get_device name names has_names data_ptr untyped_storage
    _use_count _cdata _is_view _has_compatible_shallow_copy_type __dir__ __repr__ __format__
""".split()
AUTOGRAD = """
    grad _grad grad_fn _grad_fn grad_dtype requires_grad requires_grad_ retains_grad retain_grad
    output_nr _version _base _backward_hooks _post_accumulate_grad_hooks register_hook backward
    register_post_accumulate_grad_hook _has_grad_dtype_override
""".split()
