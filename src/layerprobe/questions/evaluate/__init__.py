"""Does a probe hold on other data?"""
