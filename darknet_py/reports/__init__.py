"""Views of a trained network: its mistakes on a page, and several runs on one chart."""
