def tests_for(name):
    return []
