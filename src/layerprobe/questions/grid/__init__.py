"""How do several runs compare?"""
