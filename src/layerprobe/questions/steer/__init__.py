"""Can the model be pushed from one class to another?"""
