"""What a network is for. Each task owns its fit, examples, augmentation, metrics, results and pictures."""
