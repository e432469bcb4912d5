"""Works out, without changing the model, all that `attach` will do.

`choices` turns the user's arguments into a list of sites, with `blocks`, `branches` and `selection`.
`wiring` then prepares each site's layer and hooks, with `outputs`, `sources` and `leaks`.
"""
