"""What `watch` knows. A reader says one kind of call in the terms of an operation.

A later operation joins with a reader, and a line here or in `modules.reader`.
"""

from ..reading import Reader
from . import attention, flash_attention, flashinfer, recurrent, vllm

# By Python module, and then by the name of the function or of the method.
FUNCTIONS: dict[str, dict[str, Reader]] = {
    "torch.nn.functional": {"scaled_dot_product_attention": Reader("attention", attention.sdpa)},
    **flash_attention.FUNCTIONS,
    **flashinfer.FUNCTIONS,
    **recurrent.FUNCTIONS,
    **vllm.FUNCTIONS,
}
# The methods whose arguments a later call needs.
PLANS = flashinfer.PLANS
