"""What can be read from each layer?"""
