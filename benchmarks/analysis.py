"""An ordinary notebook of 40 cells: it loads a table, cleans it, looks at it, plots it and fits two models."""

CELLS = [
    "import numpy as np\nimport pandas as pd\nimport matplotlib.pyplot as plt",
    "rng = np.random.default_rng(0)\nn = 50_000",
    "raw = pd.DataFrame({\n"
    "    'day': pd.Timestamp('2024-01-01') + pd.to_timedelta(rng.integers(0, 365, n), 'D'),\n"
    "    'region': rng.choice(['north', 'south', 'east', 'west'], n),\n"
    "    'units': rng.poisson(4, n),\n"
    "    'price': rng.gamma(4, 5, n).round(2),\n"
    "    'discount': np.where(rng.random(n) < 0.05, np.nan, rng.random(n) / 3),\n"
    "})",
    "raw.to_csv('/tmp/sales.csv', index=False)",
    "df = pd.read_csv('/tmp/sales.csv', parse_dates=['day'])",
    "df.head()",
    "df.info()",
    "df.describe()",
    "df.isna().sum()",
    "df['discount'] = df['discount'].fillna(df['discount'].median())",
    "df = df.drop_duplicates()",
    "df = df[df['units'] > 0].copy()",
    "df['revenue'] = df['units'] * df['price'] * (1 - df['discount'])",
    "df['month'] = df['day'].dt.month\ndf['weekday'] = df['day'].dt.dayofweek",
    "df['region'].value_counts()",
    "df.sort_values('revenue', ascending=False).head(10)",
    "df.groupby('region')['revenue'].agg(['mean', 'median', 'sum'])",
    "df.pivot_table('revenue', 'month', 'region', 'sum')",
    "df['revenue'].hist(bins=40)\nplt.show()",
    "daily = df.groupby('day')['revenue'].sum()",
    "daily.rolling(7).mean().plot()\nplt.show()",
    "df.select_dtypes('number').corr()",
    "df.sample(2000, random_state=0).plot.scatter('price', 'revenue', s=3)\nplt.show()",
    "targets = pd.DataFrame({'region': ['north', 'south', 'east', 'west'], 'target': [60, 70, 65, 75]})",
    "df = df.merge(targets, on='region')",
    "df['hit'] = df['revenue'] > df['target']",
    "pd.crosstab(df['region'], df['hit'], normalize='index')",
    "from sklearn.ensemble import RandomForestClassifier\nfrom sklearn.linear_model import LogisticRegression\n"
    "from sklearn.metrics import classification_report, roc_auc_score\n"
    "from sklearn.model_selection import train_test_split\nfrom sklearn.preprocessing import StandardScaler",
    "X = pd.get_dummies(df[['region', 'units', 'price', 'month', 'weekday']], dtype=float)\ny = df['hit']",
    "X_train, X_test, y_train, y_test = train_test_split(X, y, random_state=0)",
    "scaler = StandardScaler().fit(X_train)",
    "linear = LogisticRegression().fit(scaler.transform(X_train), y_train)",
    "linear.score(scaler.transform(X_test), y_test)",
    "forest = RandomForestClassifier(10, max_depth=6, random_state=0).fit(X_train, y_train)",
    "predicted = forest.predict(X_test)",
    "print(classification_report(y_test, predicted))",
    "roc_auc_score(y_test, forest.predict_proba(X_test)[:, 1])",
    "importance = pd.Series(forest.feature_importances_, X.columns).sort_values()",
    "importance.plot.barh()\nplt.show()",
    "df.groupby(['region', 'month'])['revenue'].sum().to_csv('/tmp/summary.csv')",
]
