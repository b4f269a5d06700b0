"""A gated self-attention module for use in custom models."""

import torch
from torch import Tensor, nn

from .gate import Gate


class GatedSelfAttention(nn.Module):
    """Multi-head self-attention whose output ``a`` is blended with its input ``x``: ``g * a + (1 - g) * x``.

    The blend takes the place of the residual connection, so do not add ``x`` again::

        attention = GatedSelfAttention(hidden_size=256, num_heads=4, causal=True)
        x = attention(x, attention_mask)

    Args:
        hidden_size: The width of the input and of the output.
        num_heads: The number of heads; it must divide ``hidden_size``.
        dropout: The probability of dropping an attention weight in training.
        causal: Whether each position attends only to itself and to earlier positions.
    """

    def __init__(self, hidden_size: int, num_heads: int, dropout: float = 0.0, causal: bool = False) -> None:
        super().__init__()
        if hidden_size < 1 or num_heads < 1 or hidden_size % num_heads:
            raise ValueError(f"hidden_size ({hidden_size}) must be a positive multiple of num_heads ({num_heads}).")
        if not 0.0 <= dropout <= 1.0:
            raise ValueError(f"dropout must be between 0 and 1, not {dropout}.")
        self.hidden_size = hidden_size
        self.num_heads = num_heads
        self.dropout = dropout
        self.causal = causal
        self.qkv_proj = nn.Linear(hidden_size, 3 * hidden_size)
        self.out_proj = nn.Linear(hidden_size, hidden_size)
        self.deepseed_gate = Gate(hidden_size)

    def forward(self, x: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        """Attend over ``x``, of shape (batch, sequence, hidden_size), and return a tensor of the same shape.

        ``attention_mask`` has shape (batch, sequence), with 1 or True at tokens and 0 or False at padding.
        """
        self._check(x, attention_mask)
        query, key, value = self.qkv_proj(x).unflatten(-1, (3, self.num_heads, -1)).permute(2, 0, 3, 1, 4).unbind()
        heads = self._attend(query, key, value, attention_mask)
        attended = self.out_proj(heads.transpose(1, 2).flatten(2))
        return x + self.deepseed_gate(attended) * (attended - x)

    def extra_repr(self) -> str:
        return f"num_heads={self.num_heads}, dropout={self.dropout}, causal={self.causal}"

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None) -> Tensor:
        attend = nn.functional.scaled_dot_product_attention
        dropout = self.dropout if self.training else 0.0
        if attention_mask is None:
            return attend(query, key, value, dropout_p=dropout, is_causal=self.causal)
        visible = attention_mask.bool()[:, None, None, :]
        if self.causal:
            visible = visible.expand(-1, -1, query.shape[2], -1).tril()
        # Some kernels return NaN for a fully masked query, so let such a query attend to every key and zero its output.
        fully_masked = ~visible.any(dim=-1, keepdim=True)
        return attend(query, key, value, attn_mask=visible | fully_masked, dropout_p=dropout).masked_fill(
            fully_masked, 0.0
        )

    def _check(self, x: Tensor, attention_mask: Tensor | None) -> None:
        if x.dim() != 3 or x.shape[-1] != self.hidden_size:
            raise ValueError(f"x must have shape (batch, sequence, {self.hidden_size}), not {tuple(x.shape)}.")
        if attention_mask is None:
            return
        if attention_mask.shape != x.shape[:2]:
            raise ValueError(
                f"attention_mask must have shape (batch, sequence) = {tuple(x.shape[:2])}, "
                f"not {tuple(attention_mask.shape)}."
            )
        # An additive mask would be read inverted. This check needs a host-device sync, so it runs only for float masks.
        if attention_mask.is_floating_point() and not torch.compiler.is_compiling() and (attention_mask < 0).any():
            raise ValueError(
                "attention_mask must hold 1 at tokens and 0 at padding. For an additive mask, pass `mask == 0`."
            )
