"""Hugging Face Trainer: a tiny BERT learns whether a sequence is made of low or high tokens."""

import torch
from transformers import (
    BertConfig,
    BertForSequenceClassification,
    Trainer,
    TrainingArguments,
    set_seed,
)


def main():
    set_seed(0)
    data = torch.Generator().manual_seed(0)
    examples = [
        {"input_ids": torch.randint(1, 16, (8,), generator=data) + 16 * label, "labels": label}
        for label in [0, 1] * 256
    ]
    config = BertConfig(
        vocab_size=32,
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    arguments = TrainingArguments(
        output_dir="trainer-output",
        learning_rate=1e-2,
        max_steps=12,
        logging_steps=4,
        save_strategy="no",
        report_to="none",
    )
    trainer = Trainer(BertForSequenceClassification(config), arguments, train_dataset=examples)
    trainer.train()

    checksum = sum(p.detach().cpu().double().abs().sum() for p in trainer.model.parameters())
    print(f"weights checksum {checksum:.6f}")


if __name__ == "__main__":
    main()
