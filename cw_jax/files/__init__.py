"""Reading data sets, and saving what attacks return."""
