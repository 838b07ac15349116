import torch


def largest_allocation(function, *args):
    """The bytes of the largest tensor that a call makes on the CPU, also inside an op."""
    with torch.profiler.profile(profile_memory=True) as profile:
        function(*args)
    return max(event.nbytes() for event in profile.profiler.kineto_results.events() if event.name() == "[memory]")
