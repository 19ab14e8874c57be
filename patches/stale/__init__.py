"""Programs that stock torch compiles without complaint, and then runs differently from eager."""
