"""Routes and wire types. Domain errors become HTTP here."""
