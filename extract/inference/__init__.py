"""Running an encoder, and all that makes that fast. Each fast form is derived from the model."""
