import torch


def allocations(function, *args):
    """The bytes of each tensor that a call makes on the CPU, also inside an op. One that is freed counts negative."""
    with torch.profiler.profile(profile_memory=True) as profile:
        function(*args)
    return [event.nbytes() for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]


def largest_allocation(function, *args):
    return max(allocations(function, *args))
