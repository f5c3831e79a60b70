"""Times Stepwell and its peers on the same work, in the same run. Start it with scripts/bench."""
