"""Loading of MUX-USCT's data sets, and checks of their geometry."""
