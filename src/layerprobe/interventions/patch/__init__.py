"""Interchange interventions: giving one text the state that another text has."""
