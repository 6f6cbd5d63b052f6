"""What runs the model on a batch of prompts: JAX or PyTorch. Also the untrained model of the demo."""
