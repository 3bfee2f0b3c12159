"""Does the model use the property?"""
