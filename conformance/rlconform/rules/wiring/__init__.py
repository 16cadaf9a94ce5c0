"""Which tokenizer and processor each part holds."""
