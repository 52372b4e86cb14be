"""Attention sinks, as in gpt-oss, on top of any kernel that returns its log-sum-exp.

A sink is one learned score for each head. It joins every query's softmax and has no value, so it only takes weight away
from the keys. If a kernel without it gives the output O and the log-sum-exp L, then with the sink s:

    L' = log(exp(L) + exp(s))        O' = O * exp(L - L')

A kernel's backward pass rebuilds the attention weights as exp(score - L). Given O' and L' in the place of its own
results, it therefore returns the gradients of attention with the sink, and needs to know nothing of it.

Here an output is (tokens, heads, size), and a log-sum-exp is (tokens, heads).
"""

from torch import Tensor


def output_with_sinks(output: Tensor, log_sum_exp: Tensor, sinks: Tensor) -> Tensor:
    """Returns O', from the results of attention without the sinks."""
    share_of_keys = (log_sum_exp - sinks).sigmoid()
    return (output * share_of_keys[..., None]).to(output.dtype)


def gradient_of_sinks(grad_output: Tensor, output: Tensor, log_sum_exp: Tensor, sinks: Tensor) -> Tensor:
    """Returns the gradient of the sinks, from O' and L'."""
    share_of_sink = (sinks - log_sum_exp).exp()
    along_output = (grad_output * output).sum(-1, dtype=log_sum_exp.dtype)
    return -(share_of_sink * along_output).sum(0).to(sinks.dtype)
