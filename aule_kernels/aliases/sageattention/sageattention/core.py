from aule_kernels.sageattention import *  # noqa: F403
