"""What a sweep leaves behind: the front, its analysis, its pictures and its files."""
