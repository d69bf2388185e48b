"""Regularisers. Each is called as `loss(model, images, labels)`."""
