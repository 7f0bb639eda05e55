"""Everything that passes between the ranks. No other package runs a collective, or knows how one fails."""
