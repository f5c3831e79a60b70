"""Fine-tunes distilgpt2 on Python's manual, with trainers that may come and go.

    stepwell local --trainers 3 -- python examples/finetune.py

Kill any trainer. The others go on, it is restarted, and each passage is still trained on once.
The model ends up in ./finetuned, for `from_pretrained`. It needs `pip install '.[transformers]'`.
"""

from pydoc_data.topics import topics

from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    TrainingArguments,
    default_data_collator,
)

from stepwell.transformers import StepwellTrainer

tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
text = " ".join(" ".join(topics.values()).split())
tokens = tokenizer(text, return_tensors="pt", verbose=False)["input_ids"][0]
passages = [{"input_ids": each, "labels": each} for each in tokens.unfold(0, 64, 64)]

args = TrainingArguments(
    "finetuned",
    num_train_epochs=1,
    per_device_train_batch_size=4,
    learning_rate=1e-4,
    logging_steps=1,
    save_strategy="no",
)
trainer = StepwellTrainer(
    model,
    args,
    train_dataset=passages[:240],
    data_collator=default_data_collator,
    processing_class=tokenizer,
    min_trainers=1,  # The run goes on while it has this many.
)
trainer.train()
trainer.save_model()
