"""``moempi bench``, and the measuring tools that the scripts share with it."""
