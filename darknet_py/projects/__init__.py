"""`darknet-py new`: from labelled pictures and a cfg to a project that is ready to train."""
