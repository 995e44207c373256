"""Lets vLLM's CUDA wheel run on a machine without a GPU."""


def register():
    return "host_platform_class.Host"
