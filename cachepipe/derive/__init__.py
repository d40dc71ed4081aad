"""Make a cache from another cache, without a teacher."""
