"""A made-up task for a small BERT: does a sentence have more words from the first half of the vocabulary?"""

import torch
from transformers import BertConfig, BertForSequenceClassification

WORDS, LENGTH = 40, 15


def make_model():
    config = BertConfig(
        vocab_size=WORDS + 1,
        hidden_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=64,
        max_position_embeddings=LENGTH,
    )
    return BertForSequenceClassification(config)


def make_examples(count):
    sentences = torch.randint(1, WORDS + 1, (count, LENGTH))
    return [{"input_ids": words, "labels": ((words <= WORDS // 2).sum() > LENGTH // 2).long()} for words in sentences]
