from torch.profiler import ProfilerActivity, profile


def calls_with_dtypes(function):
    """The name of each operator that `function` reaches, and the types of its arguments."""
    with profile(activities=[ProfilerActivity.CPU], record_shapes=True) as profiler:
        function()
    return [(each.name(), each.dtypes()) for each in profiler.profiler.kineto_results.events()]
