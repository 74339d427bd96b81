"""Finding, checking, augmenting and loading the examples that a network trains and is tested on."""
