"""An LSTM language model (`model=lstm`)."""

from torch import Tensor, nn


class LstmBlock(nn.Module):
    """One LSTM layer, with a norm before it and a residual connection around it."""

    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.lstm = nn.LSTM(width, width, batch_first=True)
        self.drop = nn.Dropout(dropout)

    def forward(self, x: Tensor) -> Tensor:
        outputs, _ = self.lstm(self.norm(x))
        return x + self.drop(outputs)


class LstmLanguageModel(nn.Module):
    """Predicts each next token with a stack of LSTM blocks."""

    def __init__(self, vocab_size: int, layers: int, width: int, dropout: float) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocab_size, width)
        self.blocks = nn.Sequential(*(LstmBlock(width, dropout) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, vocab_size)

    def get_output_embeddings(self) -> nn.Linear:
        """Returns the head, under the method name by which optforge finds it in a transformers model."""
        return self.head

    def forward(self, input_ids: Tensor) -> Tensor:
        """Returns the logits (batch, length, vocabulary) for `input_ids` (batch, length)."""
        return self.head(self.norm(self.blocks(self.tokens(input_ids))))
