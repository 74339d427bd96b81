"""Published models by name: where they are, fetching them, and turning timm's into Darknet's files."""
