"""Recorded runs that measure accuracy. Their figures do not depend on an idle machine."""
