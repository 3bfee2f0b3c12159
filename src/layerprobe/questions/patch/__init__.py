"""Where does the model carry a difference between two texts?"""
